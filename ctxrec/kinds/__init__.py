"""The kinds of list that every model serves besides its own ranking."""
