"""Files of rows in, files of results out, in bounded memory. Only tables need pyarrow.

sources ──▶ arrays ─────────────────────────────────┐
        └─▶ delimited, json_records, parquet ──▶ columns ──▶ Part ──predict──▶ writers
"""
