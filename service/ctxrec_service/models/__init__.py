"""Named models: their builds, stored versions and releases.

A version has three parts, in decreasing order of cost: the trained weights (`auto` only), the
*tables* (precomputed arrays, such as item similarities) and the popularity statistics. A version's
`kind` says which of them were recomputed.
"""
