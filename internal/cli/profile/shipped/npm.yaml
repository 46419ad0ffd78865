description: Node and npm, with the registries that your npm uses
toolchain: npm
binary: npm
companions: [node, npx]
detect: [package.json]
probe: [npm, --version]
