"""Datasets: settings, statistics, the change log, user aliases and the interaction loader."""
