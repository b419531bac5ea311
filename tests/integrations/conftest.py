"""These tests need the hosts' own environment, requirements/hosts.txt.

Where neither host is installed, nothing here is collected, so `pytest tests/integrations` fails for want of tests.
Where one is missing or broken, its import fails. Neither case passes as a skip.
"""

from importlib.util import find_spec

collect_ignore_glob = [] if find_spec("rectools") or find_spec("recbole") else ["test_*.py"]
