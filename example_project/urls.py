from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

urlpatterns = [
    path("", RedirectView.as_view(url="admin/django_ticker/")),
    path("admin/", admin.site.urls),
    path("api/ticker/", include("django_ticker.api.urls")),
]
