from celery import shared_task

from readings.models import Reading
from tritonq import Client, StoreUnavailable, TritonqError

client = Client()  # It connects on first use, and serves every thread and forked process.


@shared_task(autoretry_for=[StoreUnavailable], retry_backoff=True)
def store_result(job_id, pk):
    """Runs when the job ends, however it ends. Running twice does no harm."""
    try:
        fields = {"doubled": client.job(job_id).result()["Y"].tolist(), "error": ""}
    except StoreUnavailable:
        raise
    except TritonqError as error:
        fields = {"error": str(error)}
    Reading.objects.filter(pk=pk).update(**fields)
