"""Offline evaluation: protocols, metrics, sweeps, confidence intervals and context ablation."""
