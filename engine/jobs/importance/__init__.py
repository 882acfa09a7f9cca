"""The importance job: each model's contribution to an ensemble's score (Kim, Ray and Reich 2026)."""
