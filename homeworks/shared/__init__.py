"""The drivers' common code: repeated runs, their results, and the report.

Students copy a driver and edit it, so every name that a released driver uses must keep working.
"""
