"""Runs a script here, records its programs for a target that may be absent, and reports what they would cost."""
