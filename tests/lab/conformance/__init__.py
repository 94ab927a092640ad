"""The cases of test_conformance.py, and what is compared in each."""
