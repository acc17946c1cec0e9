"""The compressor as a codec for Zarr and xarray. Readers find it by the name "kernlet", through an entry point.

Its bound is always absolute. A relative one would differ between chunks, and errors would add up when a chunk is
rewritten. See docs/python.md.
"""
