"""The experiments behind tools/report. See docs/reports.md."""
