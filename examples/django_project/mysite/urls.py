from django.urls import path
from readings import views

urlpatterns = [path("readings", views.create), path("readings/<int:pk>", views.show)]
