"""The REST API: `path("api/ticker/", include("django_ticker.api.urls"))`."""
