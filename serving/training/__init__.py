"""The reference trainer: click logs in, a DLRM checkpoint out."""
