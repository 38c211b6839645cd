"""The life cycle of a job: enqueue, claim, complete, act on and prune."""
