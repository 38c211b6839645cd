"""`manage.py runticker`: a coordinator, and the executors that it starts."""
