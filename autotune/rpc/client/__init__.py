"""The tracker's client: lease boards, and run trials and models on them."""
