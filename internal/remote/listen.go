package remote

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"

	"github.com/cordon/cordon/internal/remote/web"
)

// listen opens the server's address, and gives the server its certificate. Keys and tokens never cross a network in the clear.
func listen(o serveOptions, server *http.Server, log *slog.Logger) (net.Listener, error) {
	address, err := net.ResolveTCPAddr("tcp", o.listen)
	if err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	// Over HTTP/2, Node abandons an upload by ending it as if it were whole, which would replace a file with a part.
	server.Protocols = new(http.Protocols)
	server.Protocols.SetHTTP1(true)
	if o.cert != "" {
		certificate, err := web.LoadCertificate(o.cert, o.certKey, log)
		if err != nil {
			return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		server.TLSConfig = &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate.Current(), nil }}
	} else if !address.IP.IsLoopback() && !o.behindProxy {
		return nil, fmt.Errorf("%s is not a loopback address, so keys would be sent to it in the clear: "+
			"give --tls-cert and --tls-key, or --behind-tls-proxy if a proxy ends TLS", o.listen)
	}
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return nil, err
	}
	return web.LimitConnections(server, listener, o.connections), nil
}
