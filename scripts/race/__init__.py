"""The parts of compare_llama_cpp.py."""
