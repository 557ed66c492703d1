//! A published model against transformers and llama.cpp.
