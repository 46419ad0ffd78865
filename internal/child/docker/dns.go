package docker

import (
	"errors"
	"io"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// resolver is the sandbox's name server. It is on the loopback, which a container does not share.
	resolver = "127.0.0.53:53"
	// containersResolver is an address that no network uses. It cannot be eth0's, since gVisor would send the answers out there.
	containersResolver = "192.0.0.53"
	// queryTimeout bounds one lookup, or one connection.
	queryTimeout = 30 * time.Second
	maxDatagram  = 4 << 10
)

// relayDNS leads port 53 of containersResolver to the resolver, for as long as the process lives.
func relayDNS() error {
	address := net.ParseIP(containersResolver).To4()
	loopback, err := netlink.LinkByName("lo")
	if err == nil {
		err = netlink.AddrAdd(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(address)})
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	datagrams, err := net.ListenUDP("udp4", &net.UDPAddr{IP: address, Port: 53})
	if err != nil {
		return err
	}
	streams, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: address, Port: 53})
	if err != nil {
		return err
	}
	go func() {
		for {
			query := make([]byte, maxDatagram)
			if n, client, err := datagrams.ReadFrom(query); err == nil {
				go ask("udp4", func(server net.Conn) {
					_, _ = server.Write(query[:n]) // Without an answer, the client asks again.
					if n, err := server.Read(query); err == nil {
						_, _ = datagrams.WriteTo(query[:n], client)
					}
				})
			}
		}
	}()
	go func() {
		for client, err := streams.Accept(); err == nil; client, err = streams.Accept() {
			go func() {
				defer client.Close()
				ask("tcp4", func(server net.Conn) {
					go func() { _, _ = io.Copy(server, client) }()
					_, _ = io.Copy(client, server)
				})
			}()
		}
	}()
	return nil
}

// ask calls exchange with a connection to the resolver, if there is one.
func ask(network string, exchange func(server net.Conn)) {
	if server, err := net.DialTimeout(network, resolver, queryTimeout); err == nil { //nolint:noctx // The deadline ends it.
		defer server.Close()
		_ = server.SetDeadline(time.Now().Add(queryTimeout))
		exchange(server)
	}
}
