"""Draft heads in torch: what `dump_golden.py` records, and what `train_draft_head.py` trains."""
