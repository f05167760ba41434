"""The part of the emulator that runs inside each process, once torch is imported.

It is not imported as part of `tests`, since another folder of that name may come first.
"""
