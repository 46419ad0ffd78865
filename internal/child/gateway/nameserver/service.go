package nameserver

import "strings"

// services are the prefixes under which a host publishes SRV and TXT records. The list is fixed:
// a prefix of the workload's choice would carry its data to the host's name server.
const services = `
	_mongodb._tcp _postgresql._tcp _mysql._tcp _mysqlx._tcp _redis._tcp _couchbase._tcp _couchbases._tcp _amqp._tcp _amqps._tcp
	_mqtt._tcp _secure-mqtt._tcp _nats._tcp _etcd-client._tcp _etcd-client-ssl._tcp _grpclb._tcp _grpc_config
	_ldap._tcp _ldaps._tcp _kerberos _kerberos._tcp _kerberos._udp _kpasswd._tcp _kpasswd._udp
	_submission._tcp _submissions._tcp _imap._tcp _imaps._tcp _pop3._tcp _pop3s._tcp _jmap._tcp _autodiscover._tcp
	_caldav._tcp _caldavs._tcp _carddav._tcp _carddavs._tcp _dmarc _mta-sts _smtp._tls _acme-challenge
	_sip._tcp _sip._udp _sips._tcp _stun._udp _turn._tcp _turn._udp _turns._tcp
	_xmpp-client._tcp _xmpps-client._tcp _xmpp-server._tcp _matrix._tcp _matrix-fed._tcp _minecraft._tcp`

// HostOf returns the host whose well-known service a name is, as a.test for _mongodb._tcp.a.test.
// It returns any other name whole.
func HostOf(name string) string {
	host := name
	for service := range strings.FieldsSeq(services) {
		if rest, ok := strings.CutPrefix(name, service+"."); ok && len(rest) < len(host) {
			host = rest
		}
	}
	return host
}

// IsWebService reports whether a name is that of a host's HTTP service, which apt looks up before
// each download. The answer often leads to another host, and with none apt uses the one that it was given.
func IsWebService(name string) bool {
	return strings.HasPrefix(name, "_http._tcp.") || strings.HasPrefix(name, "_https._tcp.")
}
