from elasticllm.cli import main

main()
