"""The default values in the signatures of `Client`. Every command imports them, so this module imports nothing."""

BENCH_TIMEOUT_SECONDS = 3600
QUALIFY_TIMEOUT_SECONDS = 900
