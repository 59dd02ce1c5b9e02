import signal

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and the tests send real ones.
signal.signal(signal.SIGINT, signal.default_int_handler)
