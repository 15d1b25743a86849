"""The watchdog: heartbeats, the monitor process that reads them, and its verdicts. Imports no torch."""
