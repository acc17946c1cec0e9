"""The compressor as a codec, which entry points register under the name "kernlet".

Its bound is absolute. A relative one would differ between chunks, and errors would add up when a chunk is rewritten.
"""
