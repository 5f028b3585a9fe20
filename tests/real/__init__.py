"""Official clients, through maitre, to real model servers."""
