"""The size of the seeded fault schedules, and of the test of real vLLM."""

import os

IS_FULL_RUN = bool(os.environ.get("TT_MODEL_TEST_FULL"))
"""`scripts/test --full` runs every schedule. Other runs take the first seeds, which have each kind of fault."""
