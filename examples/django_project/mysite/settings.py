import os

DEBUG = True
SECRET_KEY = "only for this example"
INSTALLED_APPS = ["readings"]
ROOT_URLCONF = "mysite.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}

# tritonq's workers get the same URL as TRITONQ_ON_DONE_BROKER_URL.
CELERY_BROKER_URL = os.environ.get("CELERY_BROKER_URL", "redis://127.0.0.1:6379/1")
