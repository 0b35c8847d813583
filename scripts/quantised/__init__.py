"""The parts of make_quantised_models.py."""
