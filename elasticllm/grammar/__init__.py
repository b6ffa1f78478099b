"""JSON schemas as token masks, by llguidance.

It runs only in child processes, which start when first needed. It holds the GIL for as long as it
builds a tokenizer, and some schemas overflow its stack or take minutes to compile.
"""
