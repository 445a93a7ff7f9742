"""Finding out from a reference which config keys matter, at which values, and in which configs.

`recording` and `source` say which keys it reads, `values` what to try for each, `runs` what it
then computes, and `contexts` which changes go together. `search` decides what to try next. Nothing
here knows any one family's keys.
"""
