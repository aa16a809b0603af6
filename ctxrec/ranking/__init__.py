"""The single path from requests to lists: histories, rules, top n and the popular fill."""
