"""Declares the commands of `command_jobs` in a worker."""

from tests.project.command_jobs import declare_command

for action in ("pass_streams", "inherit_descriptors", "set_alarm", "start_background_writer"):
    declare_command(action)
