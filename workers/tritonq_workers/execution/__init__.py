"""Internal. Runs one Celery task, from its claim to its finish. Start reading at `task.py`."""
