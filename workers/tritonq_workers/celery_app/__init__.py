"""Internal. The Celery app that runs our tasks, with its broker settings and bootsteps."""
