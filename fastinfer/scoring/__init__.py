"""Reads files of rows and writes files of results, in bounded memory. Only tables need pyarrow.

sources ──▶ arrays ───────────────────────────────────────────────────────┐
        └─▶ layout and delimited, json_records, parquet ──▶ Table ──▶ columns ──▶ Part ──predict──▶ writers
"""
