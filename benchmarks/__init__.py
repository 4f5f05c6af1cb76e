"""The speed benchmark, and the synthetic data and models that it shares with the tests."""
