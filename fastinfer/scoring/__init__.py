"""Files of rows in, files of results out, in bounded memory. Only tables need pyarrow.

sources ──▶ arrays ───────────────────────────────────────────────────────┐
        └─▶ layout and delimited, json_records, parquet ──▶ Table ──▶ columns ──▶ Part ──predict──▶ writers
"""
