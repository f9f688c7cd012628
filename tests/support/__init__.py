"""All that the tests share. No test imports from another test or from a conftest.py."""
