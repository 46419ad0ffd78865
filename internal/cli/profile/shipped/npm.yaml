description: Node and npm, with the registries that your npm uses
toolchain: npm
binary: npm
companions: [node, npx, pnpm]
detect: [package.json]
probe: [npm, --version]
