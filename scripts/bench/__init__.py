"""Comparisons with llama.cpp, for `compare_llama_cpp.py`, `compare_perplexity.py` and `make_model.py`."""
