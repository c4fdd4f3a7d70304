"""The grammar of the spec language, shipped as `rnnc.grammar`."""
