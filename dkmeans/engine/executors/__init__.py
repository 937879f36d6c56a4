"""Where the tasks of a pass run: on local threads, or on a cluster."""
