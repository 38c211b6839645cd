from django.contrib import admin
from django.urls import include, path

from django_ticker.admin import register
from django_ticker.contrib.prometheus import MetricsView

register(custom_site := admin.AdminSite("custom"))

urlpatterns = [
    path("admin/", admin.site.urls),
    path("custom/", custom_site.urls),
    path("api/ticker/", include("django_ticker.api.urls")),
    path("metrics/", MetricsView.as_view(token="scraper")),
]
