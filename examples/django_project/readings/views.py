import json

from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.http import require_POST

from readings.models import Reading
from readings.tasks import client, store_result
from tritonq import QueueFull, StoreUnavailable


@require_POST
def create(request):
    reading = Reading.objects.create()
    try:
        client.submit("double", json.loads(request.body), on_done=store_result.s(reading.pk))
    except (ValueError, QueueFull, StoreUnavailable) as error:  # InvalidInput is a ValueError.
        reading.delete()
        return JsonResponse({"error": str(error)}, status=400 if isinstance(error, ValueError) else 503)
    return JsonResponse({"id": reading.pk}, status=202)


def show(request, pk):
    reading = get_object_or_404(Reading, pk=pk)
    return JsonResponse({"doubled": reading.doubled, "error": reading.error})
