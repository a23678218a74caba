"""Token ids in, token ids out: sampling, the scan loop, beams and speculation."""
