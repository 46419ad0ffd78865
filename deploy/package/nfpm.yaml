# scripts/dist gives nfpm this file, in the directory where it has gathered the contents.
name: cordon
arch: ${GOARCH}
version: ${VERSION}
version_schema: none
release: 1
section: admin
priority: optional
maintainer: The Cordon project
homepage: https://github.com/cordon/cordon
license: Apache-2.0
description: |
  Sandbox supervisor for the commands of AI agents
  Commands run confined, and reach only the hosts that are allowed by name.
umask: 0o022
contents:
  - {src: bin/*, dst: /usr/bin/}
  - {src: systemd/*, dst: /usr/lib/systemd/system/}
  # It may come to hold a proxy's password.
  - {src: package/config.yaml, dst: /etc/cordon/config.yaml, type: config|noreplace, file_info: {mode: 0o600}}
  - {dst: /etc/cordon, type: dir}
  - {src: man/*.1.gz, dst: /usr/share/man/man1/}
  - {src: man/*.8.gz, dst: /usr/share/man/man8/}
  - {src: completions/bash/*, dst: /usr/share/bash-completion/completions/}
  - {src: completions/fish/*, dst: /usr/share/fish/vendor_completions.d/}
  - {src: completions/zsh/*, dst: /usr/share/zsh/vendor-completions/, packager: deb}
  - {src: completions/zsh/*, dst: /usr/share/zsh/site-functions/, packager: rpm}
  - {src: docs/*.md, dst: /usr/share/doc/cordon/}
  - {src: docs/guide, dst: /usr/share/doc/cordon/guide, type: tree}
  - {src: docs/generated, dst: /usr/share/doc/cordon/generated, type: tree}
  - {src: docs/internals, dst: /usr/share/doc/cordon/internals, type: tree}
  - {src: CHANGELOG.md, dst: /usr/share/doc/cordon/CHANGELOG.md}
  - {src: LICENSE, dst: /usr/share/doc/cordon/copyright}
  - {dst: /usr/share/doc/cordon, type: dir}
scripts:
  postinstall: package/postinstall
  preremove: package/preremove
  postremove: package/postremove
rpm:
  buildhost: localhost
overrides:
  rpm:
    depends: [/usr/sbin/groupadd, /usr/sbin/useradd]
