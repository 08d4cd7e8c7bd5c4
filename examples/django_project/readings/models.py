from django.db import models


class Reading(models.Model):
    doubled = models.JSONField(null=True)
    error = models.TextField(default="")
