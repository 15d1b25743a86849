"""The rank's own GPU and host: choosing them, tuning them, and every call that needs CUDA."""
