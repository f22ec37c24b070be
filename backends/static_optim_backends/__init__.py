"""Platform code for static_optim. Each subpackage imports its platform; this one does not."""
